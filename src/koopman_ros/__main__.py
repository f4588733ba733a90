"""`python -m koopman_ros` is the `koopman` command, which colcon does not put on the PATH."""

from koopman_ros.cli.main import main

if __name__ == "__main__":
    main()
