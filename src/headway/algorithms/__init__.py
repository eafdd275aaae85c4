"""Everything that differs between algorithms.

Each algorithm is one file in `presets/`. The modules beside that folder are the steps that all of them share, in the
order of a step: `samples`, `shaping`, `advantages`, `aggregation` and `objective`.
"""
