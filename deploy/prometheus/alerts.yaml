groups:
  - name: supervise
    rules:
      # After a failure that it will not restart, the supervisor exits, and its metrics go with it.
      - alert: SupervisorDown
        expr: up == 0 and on (job, instance) last_over_time(supervise_ready[1d])
        for: 2m
        labels: {severity: page}
        annotations:
          summary: "The supervisor on {{ $labels.instance }} does not answer. Run supervise explain there."

      - alert: EngineUnready
        expr: supervise_state{state="unready"} == 1
        for: 2m
        labels: {severity: page}
        annotations:
          summary: "The engine on {{ $labels.instance }} has stopped serving. Run supervise status there."

      # Slow is not stuck: a start that makes progress never alerts.
      - alert: EngineStartStalled
        expr: supervise_seconds_since_progress > 180 and ignoring (state) supervise_state{state="starting"} == 1
        labels: {severity: warning}
        annotations:
          summary: "Start-up on {{ $labels.instance }} has made no progress for over 3 minutes."

      # From the time of the failure, as increase() misses the first one of each cause.
      - alert: EngineFailed
        expr: time() - supervise_last_failure_timestamp_seconds < 900
        labels: {severity: warning}
        annotations:
          summary: "The engine on {{ $labels.instance }} failed: {{ $labels.cause }} ({{ $labels.confidence }})."

      - alert: EngineRestartLoop
        expr: increase(supervise_restarts_total[1h]) > 2.5
        labels: {severity: page}
        annotations:
          summary: "The engine on {{ $labels.instance }} keeps restarting."

      - alert: GpuFailed
        expr: supervise_gpu_health{health="failed"} == 1
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.uuid }} on {{ $labels.instance }} has failed."

      - alert: GpuDegraded
        expr: supervise_gpu_health{health="degraded"} == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.uuid }} on {{ $labels.instance }} is degraded."
