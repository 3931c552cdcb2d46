from aginfer.cli import main

main(prog_name="aginfer")
