"""Running a script so that nothing which it or its children write, remove or rename outlives the command.

`overlay.py` keeps every change in a scratch folder. Two things lead to it: in each Python of the script,
`redirect.py` wraps the file functions; for other programs and native code, `supervisor.py` answers their system
calls. Where there can be no supervisor, `programs.py` refuses what cannot be redirected. Nothing here imports
torch.
"""
