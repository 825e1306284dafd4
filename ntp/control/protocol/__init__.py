"""What workers and the controller say to each other, and a worker's side of it. No I/O."""
