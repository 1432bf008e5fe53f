std = "min"
max_line_length = 110
read_globals = { "slurm", "plugin" }
allow_defined_top = true
-- Slurm calls the globals that these scripts define.
ignore = { "131" }
