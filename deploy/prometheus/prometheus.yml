global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # The alerts and the dashboard find the daemon's process by this name.
  - job_name: aginfer
    static_configs:
      - targets: ["127.0.0.1:8300"]
