from mrc.cli import main

main()
