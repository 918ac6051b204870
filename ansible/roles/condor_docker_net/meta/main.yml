galaxy_info:
  role_name: condor_docker_net
  description: Installs or upgrades condor_docker_net, writes its knobs, and sets the host up
  min_ansible_version: "2.14"
dependencies: []
