from tilelang_core.tools.command import main

main()
