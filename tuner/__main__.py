from tuner._cli import main

main(prog_name="tune")
