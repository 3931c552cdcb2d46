"""The offline tools: traces, the benchmark, the simulator and the planner. The running daemon imports none."""
