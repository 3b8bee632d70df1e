"""A module's translated programs on disk, so that a later process need not export them again.

A stored program is used only if three things are as they were: all that the module's code can read
(fingerprint.py), the files of all imported code (files.py), and the calls of PyTorch that the
module makes in an eager run (rehearsal.py). Its first call is then audited as usual.
"""
