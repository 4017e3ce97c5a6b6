from forkwise.cli import main

main()
