from longtrail.cli.main import main

# Worker processes import this file too.
if __name__ == "__main__":
    main()
