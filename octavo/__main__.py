from octavo.cli.main import main

main()
