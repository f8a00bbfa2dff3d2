"""What a run found: as data (`model.py`, filled by `load.py`), and in each form that it can be shown in."""
