from dispatcher.cli.dpdisp import main

if __name__ == "__main__":
    main()
