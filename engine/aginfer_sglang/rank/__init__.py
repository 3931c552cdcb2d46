"""The part of the plugin that runs on the scheduler thread of each rank."""
