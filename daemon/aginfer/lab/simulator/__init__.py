"""The daemon's own tracker and policy, run in virtual time against a model of the engine."""
