# One replica and its Service, with no gateway. Give it after a file that sizes the engine.
engine:
  replicas: 1
daemon:
  # Nothing else serves meanwhile, so a stop is kept short.
  drainSeconds: 20
gateway:
  enabled: false
disruptionBudget:
  enabled: false
networkPolicy:
  enabled: false
