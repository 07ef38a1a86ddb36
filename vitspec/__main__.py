from vitspec.cli import app

app(prog_name="vitspec")
