from hvdctr.cli.main import main

main()
