"""The rank process: it joins the process groups and runs the engine's loop. It imports no Ray."""
