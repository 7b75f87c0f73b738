# docs/troubleshooting.md says what to do about each.
groups:
  - name: millrace
    rules:
      - alert: MillraceDown
        expr: up{job=~"millrace.*"} == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} does not answer."
      - alert: MillraceLaneHasNoLeader
        expr: sum by (job, lane) (millrace_lane_leading) == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "Lane {{ $labels.lane }} has no leader. See millrace cluster status."
      - alert: MillraceLaneRefusesWrites
        expr: millrace_lane_leading == 1 unless (millrace_lane_writable == 1 or millrace_lane_full == 1)
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "Lane {{ $labels.lane }} has failed on {{ $labels.instance }}. See its log."
      - alert: MillraceDiskFull
        expr: millrace_store_full == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} is out of space. Delete data or add space."
      - alert: MillraceDamage
        expr: increase(millrace_damaged_reads_total[15m]) + increase(millrace_background_errors_total[15m]) > 0
        labels: { severity: critical }
        annotations:
          summary: "Lane {{ $labels.lane }} met damage or a disk error on {{ $labels.instance }}. See its log."
      - alert: MillraceUnderReplicated
        expr: (millrace_lane_in_sync_replicas and millrace_lane_leading == 1) < on (job, instance) group_left millrace_lane_replicas_wanted
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Lane {{ $labels.lane }} has only {{ $value }} copies in sync."
      - alert: MillraceElections
        expr: sum by (job, lane) (increase(millrace_lane_terms_led_total[30m])) > 8
        labels: { severity: warning }
        annotations:
          summary: "Lane {{ $labels.lane }} keeps changing its leader. Look for a stalling disk or network."
      - alert: MillraceStoreNearlyFull
        expr: sum by (job, instance) (millrace_disk_bytes) / (millrace_store_limit_bytes > 0) > 0.85
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} is at {{ $value | humanizePercentage }} of store.max_size."
      - alert: MillraceSlowWrites
        expr: sum by (job, instance) (rate(millrace_slow_writes_total[5m])) > 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Writes are slow on {{ $labels.instance }}. Its log has their stages."
      - alert: MillraceShardBusy
        expr: rate(millrace_shard_busy_microseconds_total[5m]) / 1e6 > 0.75
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "Shard {{ $labels.shard }} of {{ $labels.instance }} is nearly full."
      - alert: MillraceCleanerBehind
        expr: millrace_cleaner_debt_bytes > 0.25 * millrace_disk_bytes and deriv(millrace_cleaner_debt_bytes[15m]) > 0
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "The cleaner of lane {{ $labels.lane }} is losing ground."
      - alert: MillraceLimitReached
        expr: sum by (job, instance, limit) (increase(millrace_limit_reached_total[5m])) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} keeps enforcing {{ $labels.limit }}."
      - alert: MillraceGroupFallingBehind
        expr: millrace_group_lag > 10000 and deriv(millrace_group_lag[15m]) > 0
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "Group {{ $labels.group }} is {{ $value }} behind in {{ $labels.topic }}."
      - alert: MillraceRecordsExpiredUnread
        expr: increase(millrace_overtaken_group_positions_total[15m]) > 0 or increase(millrace_queue_expired_total[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "Retention deleted records that a group had yet to read."
      - alert: MillraceDeadLetters
        expr: sum by (job, group, topic) (increase(millrace_queue_dead_total[15m])) > 0
        labels: { severity: warning }
        annotations:
          summary: "Group {{ $labels.group }} has given up on messages of {{ $labels.topic }}."
      - alert: MillraceTransactionStuck
        expr: millrace_transaction_oldest_age_milliseconds > 16 * 60 * 1000
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "A transaction holds readers of lane {{ $labels.lane }} back. See millrace txn list."
      - alert: MillraceTimersLate
        expr: millrace_timers_overdue_milliseconds > 10000
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Timers of lane {{ $labels.lane }} are late."
      - alert: MillraceClockJumped
        expr: millrace_clock_jumped == 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The wall clock of {{ $labels.instance }} is not trusted. If it is wrong, correct it within the hour."
      - alert: MillraceBackupOverdue
        expr: time() - max by (job) (millrace_last_backup_timestamp_seconds > 0) > 26 * 3600
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The last whole backup is over a day old."
