# A .deb or an RPM on the control node. Without one, the package comes from the host's repositories.
condor_docker_net_package_file: ""
# ep, ap or both. By default `setup` takes the role from DAEMON_LIST.
condor_docker_net_role: ""
# Knobs and their values, such as {DOCKER_NET_DEFAULT_MODE: node, DOCKER_NET_ENFORCE: false}.
condor_docker_net_knobs: {}
# Under Grid Engine, use a file in /etc/condor_docker_net/config.d.
condor_docker_net_knobs_file: /etc/condor/config.d/90-condor_docker_net-knobs.conf
