# promtool test rules alerts_test.yml
# In each case the instance `well` stays just short of the alert.
rule_files: [alerts.yml]

tests:
  - name: a daemon that is down, unlike one that restarts once
    interval: 1m
    input_series:
      - {series: 'up{job="aginfer",instance="ill"}', values: 1 1 0x5}
      - {series: 'up{job="aginfer",instance="well"}', values: 1 1 1 1 1 0 1}
      - {series: 'up{job="other",instance="well"}', values: 0x7}
    promql_expr_test:
      - expr: &firing 'count by (alertname, instance) (ALERTS{alertstate="firing"})'
        eval_time: 5m
        exp_samples: [{labels: '{alertname="AginferDaemonDown",instance="ill"}', value: 1}]

  - name: three restarts, unlike two
    interval: 1m
    input_series:
      - {series: 'process_start_time_seconds{job="aginfer",instance="ill"}', values: 1x5 2x5 3x5 4x5}
      - {series: 'process_start_time_seconds{job="aginfer",instance="well"}', values: 1x5 2x5 3x11}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples: [{labels: '{alertname="AginferDaemonRestarting",instance="ill"}', value: 1}]

  - name: an engine that is gone, unlike one that has just stopped
    interval: 1m
    input_series:
      - {series: 'aginfer_engine_up{instance="ill"}', values: 1 0x5}
      - {series: 'aginfer_engine_up{instance="well"}', values: 1 1 1 0 0 0}
    promql_expr_test:
      - expr: *firing
        eval_time: 5m
        exp_samples: [{labels: '{alertname="AginferEngineUnreachable",instance="ill"}', value: 1}]

  - name: an engine that never starts, unlike a new one that is loading its model
    interval: 1m
    input_series:
      - {series: 'aginfer_engine_up{instance="ill"}', values: 0x35}
      - {series: 'aginfer_engine_up{instance="well"}', values: _x10 0x25}
    promql_expr_test:
      - expr: *firing
        eval_time: 35m
        exp_samples: [{labels: '{alertname="AginferEngineUnreachable",instance="ill"}', value: 1}]

  - name: a classes file that stays bad, unlike one that is soon mended
    interval: 1m
    input_series:
      - {series: 'aginfer_classes_reload_failed{instance="ill"}', values: 0 1x6}
      - {series: 'aginfer_classes_reload_failed{instance="well"}', values: 0 0 1 1 1 1 0 0}
    promql_expr_test:
      - expr: *firing
        eval_time: 7m
        exp_samples: [{labels: '{alertname="AginferClassesNotReloaded",instance="ill"}', value: 1}]

  - name: work that is both old and failing, unlike either alone
    interval: 1m
    input_series:
      - {series: 'aginfer_outbound_oldest_age_seconds{instance="ill"}', values: 0+60x5}
      - {series: 'aginfer_outbound_consecutive_failures{instance="ill"}', values: 0+20x5}
      - {series: 'aginfer_outbound_oldest_age_seconds{instance="well"}', values: 0+60x5}
      - {series: 'aginfer_outbound_consecutive_failures{instance="well"}', values: 1x5}
      - {series: 'aginfer_outbound_oldest_age_seconds{instance="well-too"}', values: 5x5}
      - {series: 'aginfer_outbound_consecutive_failures{instance="well-too"}', values: 0+20x5}
    promql_expr_test:
      - expr: *firing
        eval_time: 4m
        exp_samples: [{labels: '{alertname="AginferOutboundStuck",instance="ill"}', value: 1}]

  - name: many unserved turns, unlike a few or no traffic
    interval: 1m
    input_series:
      - {series: 'aginfer_turns_total{instance="ill",outcome="served"}', values: 0+80x20}
      - {series: 'aginfer_turns_total{instance="ill",outcome="unserved"}', values: 0+20x20}
      - {series: 'aginfer_turns_total{instance="well",outcome="served"}', values: 0+92x20}
      - {series: 'aginfer_turns_total{instance="well",outcome="unserved"}', values: 0+8x20}
      - {series: 'aginfer_turns_total{instance="idle",outcome="served"}', values: 0x20}
      - {series: 'aginfer_turns_total{instance="idle",outcome="unserved"}', values: 0x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples: [{labels: '{alertname="AginferTurnsFailing",instance="ill"}', value: 1}]

  - name: a lasting overload, unlike a short one
    interval: 1m
    input_series:
      - {series: 'aginfer_load{instance="ill"}', values: 1.4x30}
      - {series: 'aginfer_load{instance="well"}', values: 0.8x24 3x5}
    promql_expr_test:
      - expr: *firing
        eval_time: 30m
        exp_samples: [{labels: '{alertname="AginferOverloaded",instance="ill"}', value: 1}]

  - name: prompts that are computed again
    interval: 1m
    input_series:
      - {series: 'aginfer_prompt_tokens_total{instance="ill"}', values: 0+1000x30}
      - {series: 'aginfer_recomputed_tokens_total{instance="ill"}', values: 0+600x30}
      - {series: 'aginfer_prompt_tokens_total{instance="well"}', values: 0+1000x30}
      - {series: 'aginfer_recomputed_tokens_total{instance="well"}', values: 0+250x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 30m
        exp_samples: [{labels: '{alertname="AginferCacheThrashing",instance="ill"}', value: 1}]

  - name: copies that fail, unlike migrations that are refused
    interval: 1m
    input_series:
      - {series: 'aginfer_migrations_total{instance="ill",outcome="failed",reason="copy_failed"}', values: 0+3x20}
      - {series: 'aginfer_migrations_total{instance="well",outcome="skipped",reason="stale"}', values: 0+50x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples: [{labels: '{alertname="AginferMigrationsFailing",instance="ill"}', value: 1}]

  - name: an engine that cannot serve, unlike one that paused for a while
    interval: 1m
    input_series:
      - {series: 'aginfer_engine_up{instance="ill"}', values: 1x15}
      - {series: 'aginfer_engine_ready{instance="ill"}', values: 0x15}
      - {series: 'aginfer_engine_up{instance="well"}', values: 1x15}
      - {series: 'aginfer_engine_ready{instance="well"}', values: 1x8 0x6}
    promql_expr_test:
      - expr: *firing
        eval_time: 15m
        exp_samples: [{labels: '{alertname="AginferEngineNotReady",instance="ill"}', value: 1}]

  - name: late turns and a line that does not move, unlike a few late turns
    interval: 1m
    input_series:
      - {series: 'aginfer_class_admissions_total{instance="ill",class="a",wait="late"}', values: 0+20x20}
      - {series: 'aginfer_class_admissions_total{instance="ill",class="a",wait="on_time"}', values: 0+80x20}
      - {series: 'aginfer_class_admissions_total{instance="well",class="a",wait="late"}', values: 0+8x20}
      - {series: 'aginfer_class_admissions_total{instance="well",class="a",wait="on_time"}', values: 0+92x20}
      - {series: 'aginfer_class_held_oldest_age_seconds{instance="stuck",class="a"}', values: 0+60x20}
      - {series: 'aginfer_class_target_wait_seconds{instance="stuck",class="a"}', values: 60x20}
      - {series: 'aginfer_class_held_oldest_age_seconds{instance="well",class="a"}', values: 110x20}
      - {series: 'aginfer_class_target_wait_seconds{instance="well",class="a"}', values: 60x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="AginferWaitsOverTarget",instance="ill"}', value: 1}
          - {labels: '{alertname="AginferWaitsOverTarget",instance="stuck"}', value: 1}

  - name: first tokens long after the target, unlike those near it or whole replies
    interval: 1m
    input_series:
      - {series: 'aginfer_first_token_seconds_bucket{instance="ill",class="a",outcome="served",le="45"}', values: 0x20}
      - {series: 'aginfer_first_token_seconds_bucket{instance="ill",class="a",outcome="served",le="60"}', values: 0+10x20}
      - {series: 'aginfer_first_token_seconds_bucket{instance="ill",class="a",outcome="served",le="+Inf"}', values: 0+10x20}
      - {series: 'aginfer_class_target_wait_seconds{instance="ill",class="a"}', values: 2x20}
      - {series: 'aginfer_first_token_seconds_bucket{instance="well",class="a",outcome="served",le="45"}', values: 0x20}
      - {series: 'aginfer_first_token_seconds_bucket{instance="well",class="a",outcome="served",le="60"}', values: 0+10x20}
      - {series: 'aginfer_first_token_seconds_bucket{instance="well",class="a",outcome="served",le="300"}', values: 0+10x20}
      - {series: 'aginfer_first_token_seconds_bucket{instance="well",class="a",outcome="served",le="+Inf"}', values: 0+10x20}
      - {series: 'aginfer_class_target_wait_seconds{instance="well",class="a"}', values: 60x20}
      - {series: 'aginfer_first_token_seconds_bucket{instance="well",class="a",outcome="unstreamed",le="45"}', values: 0x20}
      - {series: 'aginfer_first_token_seconds_bucket{instance="well",class="a",outcome="unstreamed",le="60"}', values: 0x20}
      - {series: 'aginfer_first_token_seconds_bucket{instance="well",class="a",outcome="unstreamed",le="300"}', values: 0+10x20}
      - {series: 'aginfer_first_token_seconds_bucket{instance="well",class="a",outcome="unstreamed",le="+Inf"}', values: 0+10x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples: [{labels: '{alertname="AginferFirstTokenSlow",instance="ill"}', value: 1}]

  - name: a full line in a batch class, which raises nothing
    interval: 1m
    input_series:
      - {series: 'aginfer_class_batch{instance="well",class="batch"}', values: 1x20}
      - {series: 'aginfer_load{instance="well"}', values: 6x20}
      - {series: 'aginfer_class_held_requests{instance="well",class="batch"}', values: 4096x20}
      - {series: 'aginfer_class_held_oldest_age_seconds{instance="well",class="batch"}', values: 5000x20}
      - {series: 'aginfer_class_target_wait_seconds{instance="well",class="batch"}', values: 600x20}
      - {series: 'aginfer_class_admissions_total{instance="well",class="batch",wait="late"}', values: 0+20x20}
      - {series: 'aginfer_first_token_seconds_bucket{instance="well",class="batch",outcome="served",le="3000"}', values: 0x20}
      - {series: 'aginfer_first_token_seconds_bucket{instance="well",class="batch",outcome="served",le="+Inf"}', values: 0+20x20}
      - {series: 'aginfer_turns_total{instance="well",outcome="served"}', values: 0+20x20}
      - {series: 'aginfer_turns_total{instance="well",outcome="unserved"}', values: 0x20}
      - {series: 'aginfer_turns_total{instance="well",outcome="deferred"}', values: 0+900x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples: []

  - name: trouble that a batch class does not hide
    interval: 1m
    input_series:
      - {series: 'aginfer_class_batch{instance="idle-batch",class="batch"}', values: 1x20}
      - {series: 'aginfer_class_held_requests{instance="idle-batch",class="batch"}', values: 0x20}
      - {series: 'aginfer_class_held_requests{instance="idle-batch",class="a"}', values: 50x20}
      - {series: 'aginfer_load{instance="idle-batch"}', values: 2x20}
      - {series: 'aginfer_class_batch{instance="full-batch",class="batch"}', values: 1x20}
      - {series: 'aginfer_class_held_oldest_age_seconds{instance="full-batch",class="a"}', values: 200x20}
      - {series: 'aginfer_class_target_wait_seconds{instance="full-batch",class="a"}', values: 60x20}
      - {series: 'aginfer_turns_total{instance="full-batch",outcome="served"}', values: 0+20x20}
      - {series: 'aginfer_turns_total{instance="full-batch",outcome="unserved"}', values: 0+20x20}
      - {series: 'aginfer_turns_total{instance="full-batch",outcome="deferred"}', values: 0+900x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="AginferOverloaded",instance="idle-batch"}', value: 1}
          - {labels: '{alertname="AginferTurnsFailing",instance="full-batch"}', value: 1}
          - {labels: '{alertname="AginferWaitsOverTarget",instance="full-batch"}', value: 1}

  - name: rebuilds that take a third of one rank, unlike as much on two
    interval: 1m
    input_series:
      - {series: 'aginfer_rebuild_seconds_total{instance="ill"}', values: 0+20x30}
      - {series: 'aginfer_tier_capacity_tokens{instance="ill",rank="0",tier="hbm"}', values: 0x30}
      - {series: 'aginfer_rebuild_seconds_total{instance="well"}', values: 0+20x30}
      - {series: 'aginfer_tier_capacity_tokens{instance="well",rank="0",tier="hbm"}', values: 0x30}
      - {series: 'aginfer_tier_capacity_tokens{instance="well",rank="1",tier="hbm"}', values: 0x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 30m
        exp_samples: [{labels: '{alertname="AginferRebuildsCostly",instance="ill"}', value: 1}]

  - name: rebuilds that stay unknown, unlike a load that does
    interval: 1m
    input_series:
      - {series: 'aginfer_figure_unknown{instance="ill",figure="recomputed_tokens"}', values: 1x20}
      - {series: 'aginfer_figure_unknown{instance="well",figure="load"}', values: 1x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples: [{labels: '{alertname="AginferRebuildsUnknown",instance="ill"}', value: 1}]

  - name: a disk that stays out of use on one rank, unlike one that comes back
    interval: 1m
    input_series:
      - {series: 'aginfer_disk_degraded{instance="ill",rank="0"}', values: 0x10}
      - {series: 'aginfer_disk_degraded{instance="ill",rank="1"}', values: 1x10}
      - {series: 'aginfer_disk_degraded{instance="well",rank="0"}', values: 0x5 1 1 1 1 0}
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples: [{labels: '{alertname="AginferDiskDegraded",instance="ill"}', value: 1}]

  - name: heavy wear over all ranks, unlike less or as much under a limit
    interval: 1m
    input_series:
      - {series: 'aginfer_disk_written_bytes_total{instance="ill",rank="0"}', values: 0+1000000000x130}
      - {series: 'aginfer_disk_written_bytes_total{instance="ill",rank="1"}', values: 0+1000000000x130}
      - {series: 'aginfer_disk_written_bytes_total{instance="well",rank="0"}', values: 0+1000000000x130}
      - {series: 'aginfer_disk_written_bytes_total{instance="limited",rank="0"}', values: 0+2000000000x130}
      - {series: 'aginfer_disk_allowance_tokens{instance="limited",rank="0"}', values: 1000x130}
    promql_expr_test:
      - expr: *firing
        eval_time: 130m
        exp_samples: [{labels: '{alertname="AginferDiskWearHigh",instance="ill"}', value: 1}]
