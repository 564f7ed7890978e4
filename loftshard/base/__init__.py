"""What every layer uses: errors, the console, options, atomic files and the process group."""
