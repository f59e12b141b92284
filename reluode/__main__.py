from reluode.cli import app

app(prog_name="reluode")
