from edge_fsdil.cli.main import main

if __name__ == "__main__":
    main()
