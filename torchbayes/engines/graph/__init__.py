"""Any Pyro model at native speed: torch's own forward and backward pass, recorded once and run by compiled code.

recorder    watches torch run the model, and gives each number that depends on the point a slot
rules       what each of torch's operations does, in terms of `slots` and `matrices`
slots       arithmetic on arrays of slots, which it cuts into single numbers and runs
steps       the list of steps on those, simplified as it grows
schedule    drops unused steps, joins the rest into loops, and lays out memory
executor    runs any schedule, so that no model needs compiling
"""
