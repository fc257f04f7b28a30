from dispatcher.cli.dpdisp import main

main()
