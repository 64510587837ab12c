groups:
  - name: lmworker
    rules:
      - alert: LmworkerNoWorker
        expr: 'lmworker:num_requests_waiting > 0 and on (queue) lmworker:workers{state="ready"} == 0'
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The queue {{ $labels.queue }} has jobs, and no worker is ready."

      - alert: LmworkerRedisAway
        expr: 'lmworker:redis_up == 0'
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The exporter cannot reach Redis."

      - alert: LmworkerExporterAway
        expr: 'absent(lmworker:redis_up)'
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Prometheus cannot reach lmworker metrics."

      - alert: LmworkerWorkerStuck
        expr: 'lmworker:workers{state="stuck"} > 0'
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "A worker on {{ $labels.queue }} is stuck in a step."

      - alert: LmworkerJobsWaitLong
        expr: 'lmworker:oldest_wait_seconds > 120'
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A job on {{ $labels.queue }} has waited {{ $value | humanizeDuration }}. Add workers, unless it is a batch."

      - alert: LmworkerMixedModels
        expr: 'lmworker:models > 1'
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "The workers on {{ $labels.queue }} have different models."

      - alert: LmworkerJobsFail
        expr: 'sum by (queue, code) (increase(lmworker:request_failure_total{code=~"engine_error|worker_lost|model_changed|unavailable|expired"}[10m])) > 0'
        for: 0m
        labels: {severity: warning}
        annotations:
          summary: "Jobs on {{ $labels.queue }} end with {{ $labels.code }}."

      - alert: LmworkerManyTakeovers
        expr: 'sum by (queue) (rate(lmworker:takeovers_total[15m])) > 0'
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Workers on {{ $labels.queue }} keep dying or restarting."

      - alert: LmworkerKvFull
        expr: 'lmworker:kv_cache_usage_perc > 0.95'
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} is short of KV memory. Lower max_jobs or max_context."

      - alert: LmworkerRedisMemory
        expr: 'lmworker:redis_memory_used_bytes / (lmworker:redis_memory_max_bytes > 0) > 0.8'
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Redis is nearly full. Raise maxmemory, or shorten result_retention."

      - alert: LmworkerRedisBusy
        expr: 'rate(lmworker:redis_cpu_seconds_total[5m]) > 0.6'
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Redis is nearing its one core. Give some queues a Redis of their own."
