from fvtrain.cli import main

raise SystemExit(main())
