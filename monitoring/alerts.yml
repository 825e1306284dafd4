# Rules group by `run`, since the instance changes with the controller's host.
groups:
  - name: ntp
    rules:
      - record: ntp:running
        expr: min by (run) (ntp_running) == 1

      - alert: NtpFailed
        expr: max by (run) (last_over_time(ntp_exit_code[30m]) != 75) > 0 unless ntp:running
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.run }} ended with code {{ $value }}"}

      - alert: NtpVanished
        expr: >-
          (min by (run) (last_over_time(ntp_running[1h])) == 1 unless on (run) ntp_running)
          or (max by (run) (ntp_workers{state="stopped"}) > 0)
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.run }} is gone, and never logged its end"}

      # Raise the limit above your longest step, evaluation or start-up.
      - alert: NtpStalled
        expr: time() - max by (run) (ntp_last_commit_timestamp_seconds) > 900 and ntp:running
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.run }} has committed no step for {{ $value | humanizeDuration }}"}

      - alert: NtpNonFiniteGradients
        expr: sum by (run) (increase(ntp_skipped_steps_total[15m])) > 5 and ntp:running
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.run }} keeps skipping updates"}

      - alert: NtpLowGoodput
        expr: >-
          sum by (run) (delta(ntp_productive_seconds[1h])) / sum by (run) (delta(ntp_wall_seconds[1h])) < 0.8
          and ntp:running
        for: 30m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.run }} had a goodput of {{ $value | humanizePercentage }} in the last hour"}

      - alert: NtpManyIncidents
        expr: sum by (run) (increase(ntp_incidents_total[1h])) > 10 and ntp:running
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.run }} has had more than 10 incidents in an hour"}

      - alert: NtpNoRecentCheckpoint
        expr: >-
          (time() - max by (run) (ntp_last_checkpoint_timestamp_seconds) or max by (run) (ntp_wall_seconds)) > 6 * 3600
          and ntp:running
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.run }} has saved no checkpoint for {{ $value | humanizeDuration }}"}

      - alert: NtpReplicaParked
        expr: max by (run, replica) (ntp_replica_degree) == 0 and on (run) ntp:running
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "replica {{ $labels.replica }} of {{ $labels.run }} is parked"}

      - alert: NtpWorkersLost
        expr: sum by (run) (max by (run, state) (ntp_workers{state=~"lost|quarantined"})) > 0 and ntp:running
        for: 30m
        labels: {severity: info}
        annotations: {summary: "{{ $labels.run }} trains on without {{ $value }} of its workers"}

      - alert: NtpStraggler
        expr: max by (run) (ntp_workers{state="slow"}) > 0 and ntp:running
        for: 15m
        labels: {severity: info}
        annotations: {summary: "{{ $labels.run }} has {{ $value }} slow workers"}
