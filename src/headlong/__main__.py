from headlong.cli import main

main()
