from meshfold.cli import main

raise SystemExit(main())
