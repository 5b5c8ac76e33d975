"""The subcommands of `ipuserve`, one a file."""
