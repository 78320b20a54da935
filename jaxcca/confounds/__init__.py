"""Everything about Z, the confounds that a partial model removes.

- `terms` says what a term such as `s(age, 4)` is, and turns terms into features. `formula` reads the user's terms.
- `search` finds the terms that a linear regression misses.
- `leaks` checks by nearest neighbours that Z has gone. `evidence` grows forests for the table of leaks.
- `new_levels` scores rows whose Z the fit has not seen.
- `adjusting` applies the search and the check to a fitted model. It is the only module here that knows of one.
"""
