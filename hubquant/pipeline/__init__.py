"""The commands, as functions. Each runs the stages in order."""
