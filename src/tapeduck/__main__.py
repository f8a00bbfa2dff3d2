from tapeduck.cli.main import main

main()
