"""The `dw` command. Each group of commands is one module, listed in `dispatch.GROUPS`."""
