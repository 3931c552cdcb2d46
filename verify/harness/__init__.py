"""What the stage harnesses share: processes, engines, clients, and the glue that runs a stage."""
