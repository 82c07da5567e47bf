"""Labels and targets.

- `parsing`: label values and table cells.
- `containers`: the lists, arrays and data frames that hold labels.
- `validation`: rejection of labels that cannot be classes.
- `target`, `multiclass`, `multilabel`, `regression`, `registry`: the encoding and loss of each kind of
target. - `calibration`, `metrics`, `evaluation`: calibration and scoring.

`parsing` and `validation` import neither NumPy nor torch, because the file readers depend on them.
"""
