# Every worker reports the same namespace-wide metrics. Aggregate them with max(), never sum().
groups:
  - name: driftway
    rules:
      - alert: DriftwayBlockedRuns
        expr: max by (dw_namespace, queue, marker) (driftway_blocked_runs) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: 'Runs are blocked on the queue {{ $labels.queue }}, marker {{ or $labels.marker "none" }}.'
          description: '`dw workflow:list --status blocked` finds them. Deploy a fix, or roll back.'
      - alert: DriftwayUnservedWork
        expr: max by (dw_namespace, queue, marker) (driftway_unserved) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: 'No worker can take the work on the queue {{ $labels.queue }}, marker {{ or $labels.marker "none" }}.'
          description: '`dw doctor` names what is missing. Check the ScaledObject of that wave.'
      - alert: DriftwayOldBacklog
        expr: max by (dw_namespace, queue, marker) (driftway_backlog_age_seconds) > 120
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: 'Work waits for over two minutes on the queue {{ $labels.queue }}, marker {{ or $labels.marker "none" }}.'
          description: 'Add workers or slots for that queue.'
      - alert: DriftwayPostgresDown
        expr: max(driftway_postgres_up) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: 'No worker can read Postgres.'
          description: 'No run moves until it is back. Nothing is lost.'
      - alert: DriftwayRedisDown
        expr: max(driftway_redis_up) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: 'No worker can reach Redis.'
          description: 'Runs go on by polling, and queries fail.'
      - alert: DriftwayProcessNotReady
        expr: driftway_process_ready == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: 'A worker process on {{ $labels.instance }} takes no work.'
          description: 'Its log has the cause.'
      - alert: DriftwayActivityRetries
        expr: |
          sum by (activity) (rate(driftway_activity_retries_total[5m]))
          / sum by (activity) (rate(driftway_activity_seconds_count[5m])) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: 'Over a quarter of the attempts at {{ $labels.activity }} are retried.'
          description: 'The workers'' logs have each failure.'
      - alert: DriftwaySlowTurns
        expr: histogram_quantile(0.99, sum by (le) (rate(driftway_turn_seconds_bucket[5m]))) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: 'One turn in a hundred takes over a second.'
          description: 'Look for a slow disk under Postgres, busy cores, or code that blocks the event loop.'
      - alert: DriftwayNoMetrics
        expr: absent(driftway_process_ready)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: 'No worker is being scraped, so the other alerts cannot fire.'
          description: 'Keep one wave warm, and check the scrape configuration.'
