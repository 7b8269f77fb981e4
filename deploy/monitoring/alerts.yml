# Every worker reports the same namespace-wide metrics. Aggregate them with max(), never sum().
# Each alert is for one Driftway namespace (dw_namespace) in one Kubernetes namespace (namespace, if
# the scrape adds it), so that a healthy deployment cannot hide a failing one.
groups:
  - name: driftway
    rules:
      - alert: DriftwayBlockedRuns
        expr: max by (namespace, dw_namespace, queue, marker) (driftway_blocked_runs) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: '{{ $labels.dw_namespace }}: Runs are blocked on the queue {{ $labels.queue }}, marker {{ or $labels.marker "none" }}.'
          description: '`dw workflow:list --status blocked` finds them. Deploy a fix, or roll back.'
      - alert: DriftwayUnservedWork
        expr: max by (namespace, dw_namespace, queue, marker) (driftway_unserved) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: '{{ $labels.dw_namespace }}: No worker can take the work on the queue {{ $labels.queue }}, marker {{ or $labels.marker "none" }}.'
          description: '`dw doctor` names what is missing. Check the ScaledObject of that wave.'
      - alert: DriftwayOldBacklog
        expr: max by (namespace, dw_namespace, queue, marker) (driftway_backlog_age_seconds) > 120
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.dw_namespace }}: Work waits for over two minutes on the queue {{ $labels.queue }}, marker {{ or $labels.marker "none" }}.'
          description: 'Add workers or slots for that queue.'
      - alert: DriftwayPostgresDown
        expr: max by (namespace, dw_namespace) (driftway_postgres_up) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: '{{ $labels.dw_namespace }}: No worker can read Postgres.'
          description: 'No run moves until it is back. Nothing is lost.'
      - alert: DriftwayRedisDown
        expr: max by (namespace, dw_namespace) (driftway_redis_up) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.dw_namespace }}: No worker can reach Redis.'
          description: 'Runs go on by polling, and queries fail.'
      - alert: DriftwayProcessNotReady
        expr: driftway_process_ready == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.dw_namespace }}: A worker process on {{ $labels.instance }} takes no work.'
          description: 'Its log has the cause.'
      - alert: DriftwayActivityRetries
        expr: |
          sum by (namespace, dw_namespace, activity) (rate(driftway_activity_retries_total[5m]))
          / sum by (namespace, dw_namespace, activity) (rate(driftway_activity_seconds_count[5m])) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.dw_namespace }}: Over a quarter of the attempts at {{ $labels.activity }} are retried.'
          description: 'The workers'' logs have each failure.'
      - alert: DriftwaySlowTurns
        expr: histogram_quantile(0.99, sum by (namespace, dw_namespace, le) (rate(driftway_turn_seconds_bucket[5m]))) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.dw_namespace }}: One turn in a hundred takes over a second.'
          description: 'Look for a slow disk under Postgres, busy cores, or code that blocks the event loop.'
      - alert: DriftwayNamespaceNotScraped
        expr: |
          group by (namespace, dw_namespace) (last_over_time(driftway_process_ready{dw_namespace!=""}[1d]))
          unless group by (namespace, dw_namespace) (driftway_process_ready)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: '{{ $labels.dw_namespace }}: No worker is being scraped any more, so its other alerts cannot fire.'
          description: 'Keep one wave warm. If the namespace was removed on purpose, silence this for a day.'
      - alert: DriftwayNoMetrics
        expr: absent(driftway_process_ready)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: 'No worker is being scraped, so the other alerts cannot fire.'
          description: 'Keep one wave warm, and check the scrape configuration.'
