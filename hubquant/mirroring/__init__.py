"""`hubquant mirror`, which keeps quantized copies of Hub models up to date.

Read the modules in this order:
- `config` reads the TOML file, and `wanted` expands its entries into copies, one for each source and preset.
- `run` has the steps of a run. It gives each source a turn, within the run's budget.
- `catalog` lists the Hub's repos. From it, `stock` finds the copies that there are, `watching` the models that each
  [[watch]] takes, and `orphans` the copies that nobody asks for.
- `turn` has what a turn is given and reports. `survey` inspects the source with `upstream` and the copies' repos with
  `copy_repos`. `update` then refreshes or converts the copies.
- `state` is what outlives a run, and `state_repo` keeps it on the Hub. `ledger` reads and writes it during a run, with
  `stamps` for what needs no check and `faults` for what is not tried again.
"""
