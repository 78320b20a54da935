from jaxcca.fitting.planning import Recipe as Recipe  # forwarded
from jaxcca.fitting.planning import Split as Split  # forwarded
from jaxcca.fitting.planning import held_out as held_out  # forwarded
from jaxcca.fitting.planning import monitor_of as monitor_of  # forwarded
from jaxcca.fitting.planning import plan as plan  # forwarded
from jaxcca.fitting.planning import settled as settled  # forwarded
from jaxcca.fitting.planning import split_by as split_by  # forwarded
