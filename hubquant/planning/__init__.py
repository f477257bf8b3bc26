"""From headers and choices to a plan. Every function here is pure."""
