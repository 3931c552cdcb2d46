groups:
  - name: aginfer
    rules:
      - alert: AginferDaemonDown
        expr: up{job="aginfer"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The daemon at {{ $labels.instance }} does not answer."
          description: After exit status 78 it is not restarted, and its last log line names the setting at fault.

      - alert: AginferDaemonRestarting
        expr: changes(process_start_time_seconds{job="aginfer"}[30m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: "The daemon at {{ $labels.instance }} keeps restarting."
          description: Look for sglang_sustained_unreachable in its log, and for a dump in its dump folder.

      # A new replica's engine gets half an hour to load its model.
      - alert: AginferEngineUnreachable
        expr: |
          aginfer_engine_up == 0
            and (max_over_time(aginfer_engine_up[1h]) == 1 or aginfer_engine_up offset 30m)
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "The daemon at {{ $labels.instance }} cannot read its engine's state."
          description: The gate is open. Run `aginfer doctor --engine-url URL`, and read the engine's log.

      - alert: AginferEngineNotReady
        expr: aginfer_engine_ready == 0 and aginfer_engine_up == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The engine behind {{ $labels.instance }} answers, but says that it cannot serve."
          description: It may be warming up, paused or stopping. Read its log.

      - alert: AginferClassesNotReloaded
        expr: aginfer_classes_reload_failed > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The daemon at {{ $labels.instance }} cannot use its classes file."
          description: The old classes stay, but a restart would fail. Look for classes_not_reloaded in its log.

      - alert: AginferOutboundStuck
        expr: aginfer_outbound_oldest_age_seconds > 60 and aginfer_outbound_consecutive_failures >= 10
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "The engine behind {{ $labels.instance }} takes no orders."
          description: If this goes on, the daemon exits. Restarting the daemon does not cure a hung engine.

      - alert: AginferTurnsFailing
        expr: |
          sum without (outcome) (rate(aginfer_turns_total{outcome="unserved"}[5m]))
            / sum without (outcome) (rate(aginfer_turns_total{outcome=~"served|unserved"}[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of turns at {{ $labels.instance }} are not served."
          description: They failed, were refused, or their clients left. Unstreamed clients need a timeout above the wait.

      # A batch class is meant to keep a line, and load then measures that line. The next alert covers the other classes.
      - alert: AginferOverloaded
        expr: |
          avg_over_time(aginfer_load[5m]) > 1
            unless sum without (class) (max_over_time(aginfer_class_held_requests[5m]) and aginfer_class_batch) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: 'The load at {{ $labels.instance }} is {{ $value | printf "%.1f" }} times what it can carry.'
          description: Waits stretch past their targets. Add a replica, a disk tier or --hicache-size, or run fewer agents.

      # A turn counts as late only once its wait has ended, so the second half covers a line that does not move.
      - alert: AginferWaitsOverTarget
        expr: |
          (
            sum without (wait) (rate(aginfer_class_admissions_total{wait="late"}[5m]))
              / sum without (wait) (rate(aginfer_class_admissions_total[5m])) > 0.1
            or aginfer_class_held_oldest_age_seconds - 2 * aginfer_class_target_wait_seconds > 0
          ) unless aginfer_class_batch
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Turns of the class {{ $labels.class }} at {{ $labels.instance }} wait past their target."
          description: The live page says what holds them, and what to do next.

      - alert: AginferFirstTokenSlow
        expr: |
          histogram_quantile(0.9, sum without (outcome) (rate(aginfer_first_token_seconds_bucket{outcome!="unstreamed"}[5m])))
            - aginfer_class_target_wait_seconds > 30
            unless aginfer_class_batch
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "First tokens of the class {{ $labels.class }} at {{ $labels.instance }} come {{ $value | humanizeDuration }} after the target wait."
          description: If waits at the gate meet their target, the time goes to the engine's queue or to prefill.

      - alert: AginferRebuildsCostly
        expr: |
          rate(aginfer_rebuild_seconds_total[10m])
            / count without (rank, tier) (aginfer_tier_capacity_tokens{tier="hbm"}) > 0.25
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of GPU time at {{ $labels.instance }} goes to computing evicted KV again."
          description: Add a disk tier, --kv-codec or DRAM. The live page says which would help.

      - alert: AginferCacheThrashing
        expr: rate(aginfer_recomputed_tokens_total[10m]) / rate(aginfer_prompt_tokens_total[10m]) > 0.3
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of prompt tokens at {{ $labels.instance }} are computed again."
          description: KV is evicted before its program returns. Check that the mode is active, or add memory.

      # The two alerts above cannot fire meanwhile.
      - alert: AginferRebuildsUnknown
        expr: aginfer_figure_unknown{figure="recomputed_tokens"} > 0
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "The daemon at {{ $labels.instance }} cannot tell whether its engine's cache thrashes."
          description: /health says what would make it known, under `unknown`.

      - alert: AginferMigrationsFailing
        expr: sum without (outcome, reason) (increase(aginfer_migrations_total{outcome="failed"}[10m])) > 10
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Copies between tiers fail at {{ $labels.instance }}."
          description: Check the disk tier's volume for space and errors.

      - alert: AginferDiskDegraded
        expr: max without (rank) (aginfer_disk_degraded) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The disk tier at {{ $labels.instance }} is out of use."
          description: KV on it is rebuilt until it is back. /health gives the cause, as disk_fault.

      # 2 TB a day is what a 2 TB drive takes, if it is rated for one write a day.
      - alert: AginferDiskWearHigh
        expr: |
          86400 * sum without (rank) (rate(aginfer_disk_written_bytes_total[1h]) unless aginfer_disk_allowance_tokens) > 2e12
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "The disk tier at {{ $labels.instance }} writes {{ $value | humanize }}B a day, with no limit."
          description: Set --disk-write-gb-per-day to the drive's rating.
