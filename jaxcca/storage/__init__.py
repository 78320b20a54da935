"""Saved models, training states and checkpoints. Nothing is pickled, and loading runs no stored code.

`trees` turns an object into JSON and named arrays, and `folder` writes those atomically. `models`, `states` and
`checkpoint` say what each kind of folder holds. `migrations` reads what earlier releases wrote. The manual's page on
the saved format describes the files.
"""
