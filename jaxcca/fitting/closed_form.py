from jaxcca.fitting.solving import solve_rows as solve_rows  # forwarded
