"""PyTorch's own operator and module samples, on both front ends, against eager. `make opinfo` runs them.

`entries` turns OpInfos into calls, `front_ends` makes the calls, `checks` judges them with the help of
`exceptions`, `sweep` keeps going through crashes and interruptions, and `report` writes the tables.
"""
