"""`hubquant mirror`, which keeps quantized copies of Hub models up to date.

A run gives each source a "turn", in which all copies of that source are checked and updated. Read the modules in this
order:
- `config` reads the TOML file, and `wanted` expands its entries into copies, one for each source and preset.
- `run` has the steps of a run, and `scheduler` gives out the turns within the run's budget.
- `catalog` lists the Hub's repos. From those listings, `stock` finds the existing copies, `watching` the models that
  each [[watch]] takes, and `orphans` the copies that no config asks for. `closing` makes copies private.
- `turn` has a turn's input and outcome. `survey` finds the work that each copy needs, from the source (`upstream`) and
  from the copy's repos (`copy_repos`, `accepting`). `update` does that work, in the folders of `work_folders`.
- `state` is what outlives a run, and `state_repo` keeps the state on the Hub. `ledger` reads and writes the state
  during a run. `stamps` tells which copies need no check. `faults` and `held_back` tell which are not tried again.
"""
