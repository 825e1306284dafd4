// Where the grid's cells go: the largest that fit, with gaps between stages and between replicas.

const LABEL_WIDTH = 46, HEAD_HEIGHT = 16;

// A line has whole replicas, or else whole stages of one, or else part of a stage.
function arrangeAt(cell, { replicas, stages, tp, size }, width) {
  const gap = clamp(Math.round(cell / 3), 3, 10), room = width - LABEL_WIDTH, stage = tp * cell + gap;
  const replica = stages * stage + gap, seats = replicas * stages * tp;
  // A small job has one replica to a line.
  const beside = replicas <= 8 ? 1 : Math.floor((room + 2 * gap) / replica);
  const stagesAcross = clamp(Math.floor((room + gap) / stage), 1, stages);
  const columns = clamp(Math.floor(room / cell), 1, tp), linesOfStage = Math.ceil(tp / columns);
  const lines = Math.ceil(stages / stagesAcross) * linesOfStage, across = lines > 1 ? 1 : Math.max(1, beside);
  const top = stages > 1 && lines === 1 && stage >= 44 ? HEAD_HEIGHT : 0, pitch = lines * cell + (lines > 1 ? Math.min(gap, cell) : 0);
  const rows = Math.ceil(replicas / across), sparesTop = top + rows * pitch + gap, sparesAcross = Math.max(1, Math.floor(room / cell));
  const corner = (place) => {
    if (place >= seats) {
      const spare = place - seats;
      return [LABEL_WIDTH + (spare % sparesAcross) * cell, sparesTop + Math.floor(spare / sparesAcross) * cell];
    }
    const own = Math.floor(place / (stages * tp)), index = Math.floor(place / tp) % stages, column = place % tp;
    const line = Math.floor(index / stagesAcross) * linesOfStage + Math.floor(column / columns);
    return [
      LABEL_WIDTH + (own % across) * replica + (index % stagesAcross) * stage + (column % columns) * cell,
      top + Math.floor(own / across) * pitch + line * cell,
    ];
  };
  const height = size > seats ? sparesTop + Math.ceil((size - seats) / sparesAcross) * cell : top + rows * pitch;
  return { cell, corner, height, top, pitch, rows, across, seats, sparesTop, wraps: lines > 1, splits: linesOfStage > 1 };
}

function arrange(launch, width) {
  const tallest = launch.size > 4096 ? 420 : 300, tries = [];
  for (let cell = 40; cell >= 2; cell--) tries.push(arrangeAt(cell, launch, width));
  const fitting = tries.filter(({ height }) => height <= tallest), large = Math.min(10, fitting[0]?.cell * 0.6);
  const plain = ({ cell, wraps }) => !wraps && cell >= large, unsplit = ({ cell, splits }) => !splits && cell >= large;
  return fitting.find(plain) ?? fitting.find(unsplit) ?? fitting[0] ?? tries.at(-1);
}

// Each is [text, x, y, alignment].
function seatLabels(seats, { replicas, stages, tp, size }) {
  const labels = [], { cell, across, pitch, top } = seats;
  for (let row = 0; row < seats.rows; row += Math.ceil(14 / pitch)) {
    labels.push([row * across, LABEL_WIDTH - 6, Math.max(6, top + row * pitch + cell / 2), "right"]);
  }
  for (let group = 0; top && group < Math.min(across, replicas) * stages; group++) {
    labels.push([`stage ${group % stages}`, seats.corner(group * tp)[0], 7, "left"]);
  }
  if (size > seats.seats) labels.push(["spare", LABEL_WIDTH - 6, seats.sparesTop + cell / 2, "right"]);
  return labels;
}
