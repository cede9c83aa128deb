from isobit.cli import main

main()
