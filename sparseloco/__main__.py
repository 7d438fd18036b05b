from sparseloco.cli.main import main

main()
